"""Topologies, parts lists, flow-level and packet-level simulation, and collectives."""
