"""What travels between the sites and the server, and its file format."""
