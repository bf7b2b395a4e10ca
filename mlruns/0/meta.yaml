artifact_location: file:///work/wt/tabular/mlruns/0
creation_time: 1798608257248
experiment_id: '0'
last_update_time: 1798608257248
lifecycle_stage: active
name: Default
