"""What knows no operator: argument checks, memory, sliding windows, the machine's limits and seeded samples."""
