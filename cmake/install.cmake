include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/tonnage)
install(DIRECTORY include/ TYPE INCLUDE)
if(SKBUILD) # A wheel holds no links, so each name would be a copy.
  get_target_property(soversion tonnage SOVERSION)
  set_target_properties(tonnage tonnage_thc PROPERTIES VERSION ${soversion})
  set(names NAMELINK_SKIP)
endif()
install(TARGETS tonnage EXPORT tonnage LIBRARY ${names} INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(TARGETS tonnage_thc EXPORT tonnage LIBRARY ${names}
        INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR} ${CMAKE_INSTALL_INCLUDEDIR}/THC)
install(EXPORT tonnage NAMESPACE tonnage:: FILE tonnage-config.cmake DESTINATION ${package_folder})
write_basic_package_version_file(tonnage-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/tonnage-config-version.cmake DESTINATION ${package_folder})
install(FILES LICENSE TYPE DOC)

# Private copies of the shared dependencies, so that the installed files run without them.
foreach(dependency hwy::hwy fmt::fmt tonnage_deflate)
  get_target_property(type ${dependency} TYPE)
  if(type STREQUAL "SHARED_LIBRARY")
    install(IMPORTED_RUNTIME_ARTIFACTS ${dependency} DESTINATION ${CMAKE_INSTALL_LIBDIR}/tonnage)
  endif()
endforeach()
set_property(TARGET tonnage APPEND PROPERTY INSTALL_RPATH $ORIGIN/tonnage)
set_property(TARGET tonnage_thc APPEND PROPERTY INSTALL_RPATH $ORIGIN)
if(TARGET tonnage_command)
  file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
  set_property(TARGET tonnage_command APPEND PROPERTY INSTALL_RPATH $ORIGIN/${bin_to_lib}/tonnage)
  install(TARGETS tonnage_command)
endif()

if(SKBUILD)
  return()
endif()

# Paths are relative, so that the installed tree can be moved.
file(RELATIVE_PATH lib_to_include ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
foreach(name tonnage tonnage-thc)
  configure_file(cmake/${name}.pc.in ${name}.pc @ONLY)
  install(FILES ${PROJECT_BINARY_DIR}/${name}.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
endforeach()
