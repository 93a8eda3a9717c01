"""Regularizing the empirical risk by an f-divergence (RR-9521)."""
