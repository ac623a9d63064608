"""Return and advantage estimators, written on one backward recurrence."""
