"""`forerun plan`."""

from forerun.cli.shell import command_group

app = command_group()
