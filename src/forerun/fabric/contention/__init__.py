"""How long the paths of regular groups are, and how much they share links. Loads from hashing are expected values."""

from forerun.fabric.contention.chains import Paths, paths_through
from forerun.fabric.contention.clos import clos_tiers
from forerun.fabric.contention.dragonfly import dragonfly_tiers
from forerun.fabric.contention.groups import Groups
from forerun.fabric.contention.torus import torus_paths
from forerun.fabric.design import Design
from forerun.fabric.shapes import Clos, Torus


def paths(design: Design, groups: Groups) -> Paths:
    shape = design.shape
    if isinstance(shape, Torus):
        return torus_paths(shape, groups)
    tiers = clos_tiers(design, shape, groups) if isinstance(shape, Clos) else dragonfly_tiers(design, shape, groups)
    return paths_through(tiers, groups, design.keeps_to_one_path)
