"""ttbundle against today's way, in turn on one machine. docs/performance.md describes the method."""
