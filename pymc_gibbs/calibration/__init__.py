"""Giving a posterior the width that the data support."""
