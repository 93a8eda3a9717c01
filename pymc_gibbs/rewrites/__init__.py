"""The four rewrites. Each takes ordinary models and returns a new one."""
