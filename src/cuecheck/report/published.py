"""Shape bias on Geirhos' stimuli, worked out from the decisions that the authors published.

Geirhos et al., "ImageNet-trained CNNs are biased towards texture", 2019. The networks' decisions
predate the rule of averaging within a category, under which the ResNet-50 scores 21.4%.
"""

OVERALL = {
    "People": 0.9587,
    "ResNet-50 on Stylized ImageNet": 0.8061,
    "AlexNet": 0.4294,
    "GoogLeNet": 0.3119,
    "ResNet-50": 0.2207,
    "VGG-16": 0.1722,
}

# People, ResNet-50 on Stylized ImageNet, ResNet-50.
BY_SHAPE = {
    "airplane": (0.89, 0.40, 0.00),
    "bear": (0.93, 0.79, 0.05),
    "bicycle": (1.00, 0.88, 0.19),
    "bird": (0.97, 0.91, 0.02),
    "boat": (0.87, 0.46, 0.13),
    "bottle": (0.99, 0.88, 0.56),
    "car": (0.97, 0.68, 0.41),
    "cat": (0.96, 0.82, 0.05),
    "chair": (0.99, 0.88, 0.09),
    "clock": (1.00, 0.97, 0.71),
    "dog": (0.94, 0.91, 0.20),
    "elephant": (0.96, 0.86, 0.05),
    "keyboard": (0.94, 0.45, 0.12),
    "knife": (0.89, 0.36, 0.00),
    "oven": (0.97, 0.92, 0.13),
    "truck": (0.98, 0.89, 0.39),
}
