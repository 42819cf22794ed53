"""Passes over a whole graph: validation, shape inference, and rewrites that keep its results.

A rewrite takes a graph on which `graphs.insulate_outputs` has run, so that it may replace any node.
"""
