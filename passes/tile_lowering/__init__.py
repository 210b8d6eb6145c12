"""The parts of LowerTiles."""
