"""How the debugger shows tensors, ZeRO's shards and engines, and what it watches in a backward pass."""
