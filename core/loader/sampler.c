#include "loader/sampler.h"

#include "loader/random.h"

static double overlap_with(const dnn_object *object, const double image[4], const double crop[4],
                           dnn_overlap kind) {
    double shared = 1, own = 1, cropped = 1;
    for (int low = 0, high = 2; low < 2; low++, high++) {
        double side = image[high] - image[low];
        double first = image[low] + (double)object->box[low] * side;
        double last = image[low] + (double)object->box[high] * side;
        shared *= fmax(fmin(last, crop[high]) - fmax(first, crop[low]), 0);
        own *= last - first;
        cropped *= crop[high] - crop[low];
    }
    if (shared <= 0) return 0;
    if (kind == DNN_OF_UNION) return shared / (own + cropped - shared);
    return shared / (kind == DNN_OF_CROP ? cropped : own);
}

static bool suits(const dnn_sampler *sampler, const dnn_crop_choice *choice, const double crop[4]) {
    if (sampler->overlap == DNN_ANY_CROP) return true;
    for (int i = 0; i < choice->object_count; i++) {
        double overlap = overlap_with(&choice->objects[i], choice->image, crop, sampler->overlap);
        if (overlap >= sampler->bounds[0] && overlap <= sampler->bounds[1]) return true;
    }
    return false;
}

// The aspect is limited so that neither side is longer than the frame's.
static void draw_crop(const dnn_sampler *sampler, double crop[4], uint64_t *random) {
    double scale = dnn_random_real(random, sampler->scale[0], sampler->scale[1]);
    double aspect = dnn_random_real(random, sampler->aspect[0], sampler->aspect[1]);
    double root = fmin(fmax(sqrt(aspect), scale), 1 / scale);
    const double sides[2] = {scale * root, scale / root};
    for (int axis = 0; axis < 2; axis++) {
        crop[axis] = dnn_random_real(random, 0, 1 - sides[axis]);
        crop[axis + 2] = crop[axis] + sides[axis];
    }
}

void dnn_sampler_propose(const dnn_sampler *sampler, dnn_crop_choice *choice, uint64_t *random) {
    for (int trial = 0, found = 0; trial < sampler->trials && found < sampler->most; trial++) {
        double crop[4];
        draw_crop(sampler, crop, random);
        if (!suits(sampler, choice, crop)) continue;
        found++;
        // The n-th replaces the choice one time in n, which leaves all equally likely.
        if (dnn_random_whole(random, 0, choice->proposals++) > 0) continue;
        for (int i = 0; i < 4; i++) choice->chosen[i] = crop[i];
    }
}
