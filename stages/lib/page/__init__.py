"""What the report and the tasks' pictures are drawn with."""
