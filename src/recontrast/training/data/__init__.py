"""The training data pipeline: subject cache, cohort split, patch sampling and augmentation."""
