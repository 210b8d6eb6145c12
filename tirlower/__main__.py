"""`python -m tirlower` is the `tirlower` command."""

from tirlower.cli.app import app

app(prog_name="tirlower")
