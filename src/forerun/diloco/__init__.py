"""Elastic DiLoCo: workers train alone and agree on a shared outer step through a store."""
