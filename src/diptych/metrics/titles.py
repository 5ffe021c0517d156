"""The scores' names for people, in the order in which they are shown."""

TITLES = {
    "mean_recall": "Mean recall",
    "text_to_image_r1": "Text to image R@1",
    "text_to_image_r5": "Text to image R@5",
    "text_to_image_r10": "Text to image R@10",
    "text_to_image_mean_rank": "Text to image mean rank",
    "text_to_image_median_rank": "Text to image median rank",
    "image_to_text_r1": "Image to text R@1",
    "image_to_text_r5": "Image to text R@5",
    "image_to_text_r10": "Image to text R@10",
    "image_to_text_mean_rank": "Image to text mean rank",
    "image_to_text_median_rank": "Image to text median rank",
    "top1": "Top-1 accuracy",
    "top5": "Top-5 accuracy",
}
