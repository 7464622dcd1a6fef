like: resnet
model_types: {timm: ""}
prefix: ""
options: {architecture: resnet50}
fixed: {global_pool: avg}
unused: [num_classes, num_features, pretrained_cfg, label_names, label_descriptions, do_pooling]
names:  # $ counts from 1
  stem/conv: conv1
  stem/norm: bn1
  stages/#/#/#/conv: layer$.#.conv$
  stages/#/#/#/norm: layer$.#.bn$
  stages/#/#/shortcut/conv: layer$.#.downsample.0
  stages/#/#/shortcut/norm: layer$.#.downsample.1
heads:
  classifier:
    names: {output: fc}
