"""`forerun fabric`."""

from forerun.cli.shell import command_group

app = command_group(help="Size and simulate a cluster's network.")
