"""From a case to its outcome: planning, admitting, checking and timing. None of this knows pytest."""
