"""Who runs next. Start at `Scheduler.schedule`. Nothing here calls llama.cpp."""
