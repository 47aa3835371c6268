"""The stacked ensemble that the estimators and the fine-tuning teacher share."""
