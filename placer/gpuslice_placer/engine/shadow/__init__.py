"""Long searches, which run on a copy of the engine so that the live one can go on serving.

A *shadow engine* is a second engine that holds a snapshot of the live one's records. Nothing else uses it, so a search
there can be suspended at any step, even with transactions open. What it decides are proposals. The live engine *adopts*
each that is still valid, and drops the others.

Read `snapshot.py` first. `cycle.py` runs a scheduling cycle in this way, and `batch.py` a call's new requests.
`adoption.py` checks proposals against the live engine. `forecast.py` runs a shadow engine into the future.
"""
