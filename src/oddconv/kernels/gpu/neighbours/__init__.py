"""Rulebooks onto given sites, with no grid."""
