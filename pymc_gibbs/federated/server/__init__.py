"""The server side of a round: from messages to a posterior and the next request."""
