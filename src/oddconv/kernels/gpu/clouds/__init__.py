"""What the point operators share: samples, distances and the checks of counts."""
