"""DeepSpeed's flags, hostfiles and devices, turned into a launch plan."""
