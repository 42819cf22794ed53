"""The tree that the point operators search.

samples    counts -> where each sample's rows start
layout     the tree's arrays, and distances to its points and boxes
dividing   putting a sample's rows in an order in which neighbours are close
building   points -> the tree
searching  the walk that `nearest` and `within` share
"""
