"""Works out what a bash script would run, and runs nothing."""
