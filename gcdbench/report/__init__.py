"""Tables, figures and the report: functions of stored rows alone."""
