"""The `[fabric]` and `[traffic]` sections of a job file."""

from forerun.job.section import Section


class FabricSpec(Section):
    pass


class TrafficSpec(Section):
    pass
