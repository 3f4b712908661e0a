# Point-cloud files in train/, val/ and optionally test/ below `root`. See docs/data.md.
root: null  # the folder of scans
dataset:
  kind: folder  # the reader, which the choice of data= sets
  splits: null  # instead of the folders: {train: [files, folders or globs below root], val: [...]}
  columns: null  # names for the columns of text files without a header, such as "x y z label"
  fold: null  # such as 2/5: deal train and val, or a flat folder, into five folds, and validate on the second
  val_strip: null  # such as 0.2: validate on this share of each training scan, cut off one end
cache_dir: null  # for prepared copies of large data; null is the user's cache folder

classes: null  # such as [{name: ground, codes: 2}, {name: tree, codes: [4, 5], output: 5, thing: true}]
ignore: []  # any code that is neither here nor in a class is an error
recode: null  # other meanings of codes: [{files: "nl_*", codes: {1: [other, tree], 9: null}}]
label_field: label  # the field with the class codes
instance_field: null  # the field with object ids, which are read on thing classes and may repeat between classes
superpoint_field: null  # the field with segment ids
noise_codes: [7, 18]  # points with these in a `classification` field are left out, unless a class claims the code

up_axis: null  # x, y, z, -x, -y, -z or a vector. null is z, and refuses scans that lie on their side
unit: null  # of all lengths: m, cm, mm, ft, us-ft or a number of metres. null: the files' own, or m if any is in m
voxel_size: null  # the network sees one point of each voxel; required
voxel_point: null  # which point stands for a voxel outside training: first (null), or central, whatever the order
features: [constant]  # the network's input

crop_points: 8000  # voxels in a training crop; a smaller scene is taken whole
crop_shape: column  # column, a square at all heights, or sphere, the nearest voxels
crop_balance: 0.0  # the share of crops that are centred on a class drawn at random
crop_classes: null  # the names of the classes to draw from; null: all
batch_points: ${.crop_points}  # the most voxels in one device's batch
scenes_per_step: null  # crops per optimiser step, over all devices; gradients accumulate past batch_points
draw: by_size  # by_size, as many crops as cover a scene, or uniform, one crop per scene and pass
passes: 1  # over the data, per epoch

augment:  # null switches one off
  flip: {}  # on by default
  rotate: {degrees: 180}  # on by default
  scale: {factor: [0.9, 1.1]}  # on by default
