# Written by pt_core_plugin for reading only. The model is in pt_core_plugin.pt.
target:
- 'y'
continuous_cols:
- a
- b
- constant
categorical_cols:
- colour
- grade
date_columns:
- - day
  - ME
  - ISO8601
encode_date_columns: true
validation_split: 0.0
continuous_feature_transform: null
normalize_continuous_features: true
quantile_noise: 0
num_workers: 0
pin_memory: true
handle_unknown_categories: true
handle_missing_values: true
pickle_protocol: 2
dataloader_kwargs: {}
task: classification
encoder_config:
  task: backbone
  head: null
  head_config: null
  embedding_dims: null
  embedding_dropout: 0.0
  batch_norm_continuous_input: false
  learning_rate: 0.001
  loss: null
  metrics: null
  metrics_prob_input: null
  metrics_params: null
  target_range: null
  virtual_batch_size: null
  seed: 42
  _module_src: models.category_embedding
  _model_name: CategoryEmbeddingModel
  _backbone_name: CategoryEmbeddingBackbone
  _config_name: CategoryEmbeddingModelConfig
  layers: '8'
  activation: ReLU
  use_batch_norm: false
  initialization: kaiming
  dropout: 0.0
decoder_config: null
embedding_dims: null
embedding_dropout: 0.0
batch_norm_continuous_input: false
virtual_batch_size: null
learning_rate: 0.02
seed: 42
_module_src: ssl_models.pt_core_plugin
_model_name: PredictorModel
_config_name: SemiSupervisedConfig
quantile_scores: true
numeric_bins: 4
column_scale: true
alpha: 0.3
knockoffs:
  sampler: gaussian
  swap_probability: 0.15
columns_per_row: 2
batch_size: 32
data_aware_init_batch_size: 2000
fast_dev_run: false
max_time: null
accelerator: auto
devices: -1
devices_list: null
accumulate_grad_batches: 1
auto_lr_find: false
auto_select_gpus: true
check_val_every_n_epoch: 1
gradient_clip_val: 0.0
overfit_batches: 0.0
deterministic: false
profiler: null
early_stopping: valid_loss
early_stopping_min_delta: 0.001
early_stopping_mode: min
early_stopping_patience: 3
early_stopping_kwargs: {}
checkpoints: null
checkpoints_every_n_epochs: 1
checkpoints_name: null
checkpoints_mode: min
checkpoints_save_top_k: 1
checkpoints_kwargs: {}
load_best: false
track_grad_norm: -1
progress_bar: none
precision: '32'
trainer_kwargs: {}
optimizer: Adam
optimizer_params: {}
lr_scheduler: null
lr_scheduler_params: {}
lr_scheduler_monitor_metric: valid_loss
lr_scheduler_interval: epoch
enable_checkpointing: false
head: LinearHead
head_config:
  layers: ''
  activation: ReLU
  dropout: 0.0
  use_batch_norm: false
  initialization: kaiming
loss: CrossEntropyLoss
metrics:
- accuracy
metrics_prob_input:
- false
metrics_params:
- {}
target_range: null
_backbone_name: Backbone
consistency:
  method: pseudo_label
  beta: 1.0
  knockoffs: null
  columns_per_row: 2
  mask_probability: 0.3
  views: 3
  unlabeled_batch_size: null
  warmup_steps: null
augmentation: null
backbone_learning_rate: null
folds: 3
weigh_columns: false
checkpoints_path: saved_models
max_epochs: 3
min_epochs: 1
