"""Output sites with no grid."""
