"""The packet engine, for Clos and rail fabrics.

A port is a first-in, first-out queue, known by the time at which it runs empty, so a packet costs one event a hop. ACKs
and trimmed headers have priority, and cost one event for their whole way. Only a packet that is lost or held back gets
a timer. Left out: shared switch buffers, and PFC, which MRC does not use.
"""
