// SSD's batch samplers, which propose crops that suit an image's objects. One of all that they
// propose is taken, and each is as likely as the others.
#pragma once

#include "records/datum.h"

// What a crop shares with an object is measured against their union, the crop, or the object.
typedef enum { DNN_ANY_CROP, DNN_OF_UNION, DNN_OF_CROP, DNN_OF_OBJECT } dnn_overlap;

typedef struct {
    double scale[2], aspect[2]; // ranges
    int most, trials;           // it stops after so many proposals, or so many tries
    dnn_overlap overlap;
    double bounds[2]; // of that overlap, which one object must keep to
} dnn_sampler;

// All boxes are left, top, right and bottom, in shares of the frame that is to be cropped.
typedef struct {
    const dnn_object *objects;
    int object_count;
    double image[4]; // where the objects' image lies
    int proposals;   // so far
    double chosen[4];
} dnn_crop_choice;

void dnn_sampler_propose(const dnn_sampler *sampler, dnn_crop_choice *choice, uint64_t *random);
