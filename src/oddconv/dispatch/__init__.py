"""The kernel registry, scores, options and binding. Nothing here knows any one operator."""
