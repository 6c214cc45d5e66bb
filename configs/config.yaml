defaults:
  - _self_
  - model: small_cnn
  - dataset: mnist
  - defense: none
  - attack: square_linf
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

samples: 100                # images, the same for every defense and attack
queries: 1000               # the query budget per image
protocol: strict            # or paper: judge as the paper's code does, to compare with its tables
seed: 0                     # seeds the attack, the defense and the targets
loss: null                  # such as log_margin or reverse; by default the paper's for the defense
targeted: false             # attack toward a target class drawn for each image
bits: null                  # 8 rounds every query to what a PNG can hold
surrogates: []              # the attacker's own models: model configs or timm's names
public_model: resnet18.tv_in1k  # what distill fine-tunes: a timm name or directory, or ResNet-18 weights
baselines: []               # more defenses, at their default settings, to write the paper's table with
race: false                 # stop all attacks on an image once one succeeds; audits set this
white_box: true             # an audit also runs APGD on the undefended model, as its reference
fail_above: null            # an audit exits with status 3 if a worst-case ASR is above this percentage
rerun: false                # recompute stored results
reuse: false                # reuse the finished results of a function or an endpoint, unchecked
angles: false               # true, or image indices: trace gradient angles instead of a run
clean_samples: null         # images for the utility cost; by default 10 x samples, up to 1000
precision: null             # float64, float32, bfloat16, float16 or mixed; default: the model's own
allow_chance: false         # continue if the model's accuracy is near chance
save_adversarial: false     # keep every adversarial image, not just the first few
device: auto                # cpu, cuda or cuda:N
batch_size: null            # images under attack at once; by default chosen from the image size
fast: true                  # let long runs use ONNX Runtime on a CPU, and CUDA graphs on a GPU
shard: 0                    # the index of this job's shard of the images
shards: 1                   # the number of shards
data_root: null             # data and weights; by default the user's cache directory
results_dir: results/local  # the output directory

hydra:
  output_subdir: null
  job:
    name: gcdbench
    chdir: false
