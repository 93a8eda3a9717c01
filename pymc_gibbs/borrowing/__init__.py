"""Borrowing from historical data by the normalized power prior."""
