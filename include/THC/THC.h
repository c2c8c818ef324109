/* All that Tonnage has of Torch's THC: storages and their copies. */
#ifndef TONNAGE_THC_H
#define TONNAGE_THC_H

#include "THCStorageCopy.h"

#endif
