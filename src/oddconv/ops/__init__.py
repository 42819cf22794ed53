"""What each operator means: a frozen, validated problem and a float64 reference."""
