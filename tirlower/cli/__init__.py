"""The `tirlower` command."""
