# Endpoint: a service at model.url that you own or may test
_target_: gcdbench.models.endpoint.Remote
url: null
api: png              # or kserve_v2 (Triton, KServe) or tf_serving, which take batches of tensors
classes: null         # names in order, a file with one per line, or a count; by default the data's
field: null           # the name of a form's file field, if the PNG is not the whole body
scores: null          # logits or probabilities, where the first response does not show it
ignored_fields: []    # keys of unknown response fields that hold no scores
deterministic: false  # true if it has no noise: misclassifications then need no confirmation
size: null            # a side or [height,width]; files are scaled and center-cropped to it
channels: 3
input_name: null      # this and the next seven are for kserve_v2 and tf_serving
output_name: null     # the output with the scores, if there are several
datatype: null        # FP32, UINT8 or BYTES (a PNG); by default the server's metadata decides
channels_last: null   # true if it takes [N,H,W,C]; by default the server's metadata decides
bgr: false            # true if it takes blue, green, red; mean and std are then in that order
mean: 0               # of pixels in [0,1], for a floating-point input
std: 1
max_batch_size: 8     # images per request
max_requests: 100000  # retries included; a batch is one request
rate: null            # requests per second; max_batch_size=1 makes both limits count images
workers: 4            # concurrent requests
timeout: 30           # seconds
retries: 10
tuned: {rfd_layer: null, rfd_sigma: null}
