"""The kernel registry, scores, options and plans. Nothing here knows any one operator."""
