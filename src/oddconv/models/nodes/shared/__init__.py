"""Code that several nodes use.

Shapes: `geometry`, `inference`. Steps: `step`, `images`, `sites`, `repeats`. Lowerings: `common`, `guards`,
`interpolation`, `keys`. Native forms: `native`, `native_images`.
"""
