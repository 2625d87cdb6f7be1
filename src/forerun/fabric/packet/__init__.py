"""The packet engine, for Clos and rail fabrics.

A port is a first-in, first-out queue, known by the time at which it runs empty, so a packet costs one event a hop. ACKs
and trimmed headers have priority: they take the path's latency and never queue. Only a packet that is lost or held back
gets a timer. Left out: the bandwidth of ACKs, shared switch buffers, and PFC, which MRC does not use.
"""
