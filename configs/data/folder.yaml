# Point-cloud files in train/, val/ and optionally test/ below `root`. docs/data.md explains each key.
root: null
dataset:
  kind: folder
  splits: null  # instead of the folders: {train: [files, folders or globs below root], val: [...]}
  columns: null  # names for the columns of text files without a header, such as "x y z label"
  fold: null  # such as 2/5: deal train and val, or a flat folder, into five folds, and validate on the second
  val_strip: null  # such as 0.2: validate on this share of each training scan, cut off one end
cache_dir: null  # for prepared copies of large data; null is the user's cache folder

classes: null  # such as [{name: ground, codes: 2}, {name: tree, codes: [4, 5], output: 5, thing: true}]
ignore: []  # any code that is neither here nor in a class is an error
recode: null  # other meanings of codes: [{files: "nl_*", codes: {1: [other, tree], 9: null}}]
label_field: label
instance_field: null
superpoint_field: null
noise_codes: [7, 18]  # points with these in a `classification` field are left out, unless a class claims the code

up_axis: null  # x, y, z, -x, -y, -z or a vector. null is z, and refuses scans that lie on their side
unit: null  # of all lengths: m, cm, mm, ft, us-ft or a number of metres. null: that of the training files
voxel_size: null
voxel_point: null  # first (null) or central: the point that stands for a voxel outside training
features: [constant]

crop_points: 8000  # voxels in a training crop
crop_shape: column  # or sphere
crop_balance: 0.0  # the share of crops that are centred on a class drawn at random
crop_classes: null  # the names of the classes to draw from; null: all
batch_points: ${.crop_points}  # voxels in one device's batch
scenes_per_step: null  # a fixed number of crops per optimiser step, over all devices
draw: by_size  # or uniform: one crop per scene and pass
passes: 1  # over the data, per epoch

augment:  # null switches one off
  flip: {}
  rotate: {degrees: 180}
  scale: {factor: [0.9, 1.1]}
