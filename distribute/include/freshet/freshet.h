// All of Freshet's public API.
#pragma once

#include <freshet/array.h>
#include <freshet/attributes.h>
#include <freshet/checkpoint.h>
#include <freshet/control_flow.h>
#include <freshet/csv.h>
#include <freshet/data.h>
#include <freshet/device.h>
#include <freshet/events.h>
#include <freshet/gradients.h>
#include <freshet/graph.h>
#include <freshet/images.h>
#include <freshet/inspect.h>
#include <freshet/math.h>
#include <freshet/metrics.h>
#include <freshet/mirrored.h>
#include <freshet/nn.h>
#include <freshet/optimizers.h>
#include <freshet/precision.h>
#include <freshet/primitive.h>
#include <freshet/random.h>
#include <freshet/scan.h>
#include <freshet/session.h>
#include <freshet/spatial.h>
#include <freshet/trace.h>
#include <freshet/trainer.h>
