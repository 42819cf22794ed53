"""Rewrites that keep a graph's results. Each takes a graph whose outputs are insulated."""
