# The package that find_package(packmul) finds. pip installs the component "python" instead.
include(CMakePackageConfigHelpers)
set(package ${CMAKE_INSTALL_LIBDIR}/cmake/packmul)

install(TARGETS packmul EXPORT packmulTargets ARCHIVE COMPONENT cpp)
install(DIRECTORY include/packmul TYPE INCLUDE COMPONENT cpp)
install(EXPORT packmulTargets NAMESPACE packmul:: DESTINATION ${package} COMPONENT cpp)
write_basic_package_version_file(packmulConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/packmulConfig.cmake ${PROJECT_BINARY_DIR}/packmulConfigVersion.cmake
        DESTINATION ${package} COMPONENT cpp)
