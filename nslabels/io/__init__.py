"""File formats: decoding images, and reading and writing tables. Nothing here needs torch or a store."""
