"""Debug configs made from scripts, and checks of DeepSpeed configs."""
